"""Write the Python stubs of `protos/` into `toolway/v1`, or with --check say which are out of date."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def generate() -> dict[Path, bytes]:
    protos = sorted((ROOT / "protos").rglob("*.proto"))
    services = [proto for proto in protos if "\nservice " in proto.read_text()]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as out:
        for files, flags in (
            (protos, [f"--python_out={out}", f"--mypy_out=quiet:{out}"]),
            (services, [f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet,only_async:{out}"]),
        ):
            command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *flags, *files]
            subprocess.run(command, check=True, env=env)
        return {ROOT / stub.relative_to(out): stub.read_bytes() for stub in Path(out).rglob("*.py*")}


def main() -> None:
    stubs = generate()
    stale = [path for path, text in stubs.items() if not path.exists() or path.read_bytes() != text]
    stale += [path for path in (ROOT / "toolway/v1").glob("*_pb2*") if path not in stubs]
    if stale and "--check" in sys.argv:
        sys.exit(f"Out of date: {', '.join(path.name for path in stale)}. Run scripts/generate_stubs.py.")
    for path in stale:
        if path in stubs:
            path.write_bytes(stubs[path])
        else:
            path.unlink()
    # The config file's schema and reference come from the stubs.
    sys.exit(subprocess.call([sys.executable, ROOT / "scripts/generate_reference.py", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
