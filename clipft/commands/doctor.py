"""Check the packages, the machine and torch itself, and give the fix for each fault.

The exit code is 1 if there is a problem; warnings leave it 0.
"""

import dataclasses
import sys
from pathlib import Path

from clipft.commands.call import Call
from clipft.errors import ClipftError, ConfigError
from clipft.reporting import console

JSON = True


def run(call: Call) -> None:
    from clipft.doctor.checks import check_machine, check_packages, check_runtime

    if call.options.words:
        raise ConfigError("`clipft doctor` takes no overrides.")
    findings = [*check_packages(sys.path, Path(sys.prefix)), *check_machine(), *check_runtime()]
    problems = sum(finding.status == "problem" for finding in findings)
    if call.json:
        call.emit({"ok": not problems, "findings": [dataclasses.asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            fix = f"\n{'':9}Fix: {finding.fix}" if finding.fix else ""
            console.say(f"{finding.status:9}{finding.check}: {finding.detail}{fix}")
    if problems:
        raise ClipftError("Found 1 problem." if problems == 1 else f"Found {problems} problems.")
