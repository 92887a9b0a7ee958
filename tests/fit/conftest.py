import json
import os
import sys
import textwrap

import pytest

from support import no_driver, run_python


@pytest.fixture
def fit(tmp_path):
    """Runs the command in an empty folder, as on a machine with no driver."""

    def run(*arguments, script=None, env=None, **options):
        if script:
            (tmp_path / "job.py").write_text(textwrap.dedent(script).lstrip())
        path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        env = no_driver() | {"PATH": path, "CUDA_VISIBLE_DEVICES": None} | (env or {})
        words = ["-m", "rmm_ext", "fit", *arguments]
        result = run_python(*words, cwd=tmp_path, env=env, check=False, timeout=800, **options)
        if "--json" in arguments:
            assert result.stdout, result.stderr
            result.answer = json.loads(result.stdout)
        return result

    return run
