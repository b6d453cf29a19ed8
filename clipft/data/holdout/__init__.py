"""What is kept from training: the validation pictures, their copies and groups, and corrected rows."""
