"""Makes a rank act as if a launcher had started it."""

import os
from unittest import mock

from gradplan._launch.settings import Launch, current_launch


def act_as_if_launched_with(mailbox, check=0, report=None, strict=False):
    report = report and str(report)
    launch = Launch(strict=strict, report=report, check=check, mailboxes=[str(mailbox)])
    with mock.patch.dict(os.environ):
        launch.export()
        current_launch.cache_clear()
        return current_launch()
