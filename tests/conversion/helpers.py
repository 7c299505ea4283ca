import json
import subprocess
import sys


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_command(setup, *arguments):
    """The command in a process of its own, after the statement `setup`. Returns what it wrote to stderr."""
    script = f"import sys; {setup}; from deepseek_v3_command import main; sys.exit(main())"
    finished = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stderr
