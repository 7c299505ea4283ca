import json


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
