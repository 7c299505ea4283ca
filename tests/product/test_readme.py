"""The README's first example, as it is written there. `.ci/run` also runs this file on the installed wheel."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")


def test_the_first_example_answers(tmp_path):
    def run(*command):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "0"}  # the one test that downloads
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    (command,) = re.findall(r"^deepseek-v3 .*", README, re.MULTILINE)
    (example,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    run(*command.split())
    answer, model_module = run(sys.executable, "-c", f"{example}print(type(chat.model).__module__)").splitlines()

    assert "Paris" in answer
    assert model_module == "modeling_deepseek_v3.modeling"
    report = json.loads(run("deepseek-v3", "inspect", "smollm2", "--json"))
    assert 100e6 < report["active_parameters"] < report["total_parameters"] < 300e6
