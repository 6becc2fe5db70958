import sys

import pytest


@pytest.fixture(autouse=True)
def _keep_setuptools_importable(monkeypatch):
    """Building an environment looks for pip, and setuptools has a hook that notices.

    The hook then turns itself off for the rest of the process. On Python 3.11 a later import of
    setuptools fails, and with it AOTInductor's compiler.
    """
    others = [each for each in sys.meta_path if type(each).__name__ != "DistutilsMetaFinder"]
    monkeypatch.setattr(sys, "meta_path", others)
