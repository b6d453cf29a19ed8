"""Measure, forecast, plan and watch memory."""
