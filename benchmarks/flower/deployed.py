"""Times Flower deployed: a SuperLink and one SuperNode per site, as real processes, over TLS on 127.0.0.1.

Run it on Linux with a Python that has Flower 1.42. The last line of output is a JSON object: the seconds of each
round, and the peak memory of the SuperLink plus that of the ServerApp.

Flower keeps its defaults. Plain runs use its Message API. Its SecAgg+ exists only in the older workflow API, so
--legacy gives a plain run in that API: the like-for-like baseline for --secure.
"""

import argparse
import contextlib
import ctypes
import datetime
import ipaddress
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

HOST = "127.0.0.1"
EXECUTABLES = Path(sys.executable).parent
PR_SET_CHILD_SUBREAPER = 36

PROJECT = """
[project]
name = "benchmark"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedloom"

[tool.flwr.app.components]
serverapp = "server_app:app"
clientapp = "client_app:{client}"

[tool.flwr.app.config]
{config}
"""

CONNECTION = """
[superlink]
default = "benchmark"

[superlink.benchmark]
address = "{address}"
root-certificates = "{certificate}"
"""


class Deployment:
    """Flower's processes, with their logs and state in one folder and one deadline for all waits."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder = folder
        self.deadline = time.monotonic() + seconds
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, program: str, *arguments: str | Path) -> None:
        environment = os.environ | {
            "PATH": f"{EXECUTABLES}{os.pathsep}{os.environ['PATH']}",  # Flower starts its own programs by name
            "FLWR_HOME": str(self.folder / name),  # one each, as on separate machines
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }
        with (self.folder / f"{name}.log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                [EXECUTABLES / program, *arguments],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self, name: str) -> None:
        os.killpg(self.processes.pop(name).pid, signal.SIGKILL)

    def wait_for(self, what: str, done: Callable[[], bool]) -> None:
        while True:
            ended = [name for name, process in self.processes.items() if process.poll() is not None]
            if done():  # asked second, because `flwr run` also ends on success
                return
            if ended or time.monotonic() > self.deadline:
                for name in ended or self.processes:
                    log = (self.folder / f"{name}.log").read_text(errors="replace")
                    print(f"--- {name}\n{log[-3000:]}", file=sys.stderr)
                sys.exit(f"Gave up waiting for {what}: {', '.join(ended) + ' ended' if ended else 'out of time'}.")
            time.sleep(0.1)


def kill_descendants() -> None:
    """This process adopts orphans, so killing its children until none is left reaches every descendant."""
    while True:
        children = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # it ended meanwhile
                if f"\nPPid:\t{os.getpid()}\n".encode() in (process / "status").read_bytes():
                    children.append(int(process.name))
        if not children:
            return
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def write_certificate(folder: Path) -> tuple[Path, Path]:
    """A self-signed certificate, which serves as its own authority, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "benchmark")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem, certificate_file, key_file = serialization.Encoding.PEM, folder / "certificate.pem", folder / "key.pem"
    certificate_file.write_bytes(certificate.public_bytes(pem))
    key_file.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return certificate_file, key_file


def write_app(folder: Path, options: argparse.Namespace, result: Path) -> Path:
    app = folder / "benchmark"
    app.mkdir()
    for module in ("server_app.py", "client_app.py"):
        shutil.copy(Path(__file__).with_name(module), app)
    config = "\n".join(
        f"{key} = {json.dumps(value)}" for key, value in {**vars(options), "result": str(result)}.items()
    )
    client = "secure_app" if options.secure else "legacy_app" if options.legacy else "app"
    (app / "pyproject.toml").write_text(PROJECT.format(client=client, config=config))
    return app


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:  # all at once, so that they differ
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def listening(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((HOST, port), timeout=1):
        return True
    return False


def measure(flower: Deployment, options: argparse.Namespace) -> dict[str, object]:
    folder = flower.folder
    result, stalled = folder / "result.json", folder / "stalled"
    certificate, key = write_certificate(folder)
    port, *site_ports = free_ports(1 + options.sites)
    address = f"{HOST}:{port}"

    tls = [f"--ssl-ca-certfile={certificate}", f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}"]
    flower.start("superlink", "flower-superlink", f"--host={HOST}", f"--port={port}", *tls)
    flower.wait_for("the SuperLink", lambda: listening(port))

    link = [f"--superlink={address}", f"--root-certificates={certificate}"]
    for site, site_port in enumerate(site_ports):
        config = f"--node-config=site={site}" + (f' stalled="{stalled}"' if options.kill and site == 0 else "")
        flower.start(f"site-{site}", "flower-supernode", f"--host={HOST}", f"--port={site_port}", config, *link)

    (folder / "run").mkdir()
    (folder / "run" / "config.toml").write_text(CONNECTION.format(address=address, certificate=certificate))
    # With --stream the command lasts as long as the run, so a failed run is noticed and its log is at hand.
    flower.start("run", "flwr", "run", write_app(folder, options, result), "--stream")
    if options.kill:
        flower.wait_for("round 2", stalled.exists)
        flower.kill("site-0")
    flower.wait_for("the result", result.exists)

    served = json.loads(result.read_text())
    statuses = served["status"] + Path(f"/proc/{flower.processes['superlink'].pid}/status").read_text()
    kibibytes = sum(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses)))
    return {"round_seconds": served["round_seconds"], "server_megabytes": kibibytes * 1024 / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sites", type=int, required=True)
    parser.add_argument("--parameters", type=int, required=True, help="float32 values in the model")
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--secure", action="store_true", help="SecAgg+ with a complete graph and a majority threshold")
    parser.add_argument("--legacy", action="store_true", help="the workflow API of --secure, without SecAgg+")
    parser.add_argument("--kill", action="store_true", help="kill one SuperNode while it trains in round 2")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for the whole run (default: 1800)")
    options = parser.parse_args()
    if options.sites < 2 or options.parameters < 1 or options.rounds < 1:
        parser.error("a run needs at least 2 sites, 1 parameter and 1 round")
    if options.kill and (options.sites < 3 or options.rounds < 2):
        parser.error("--kill needs at least 3 sites and 2 rounds")

    # The SuperLink detaches a child from its process group. As a subreaper we inherit it and can end it.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # so that the clean-up runs
    with tempfile.TemporaryDirectory() as folder:
        try:
            print(json.dumps(measure(Deployment(Path(folder), options.timeout), options)))
        finally:
            kill_descendants()


if __name__ == "__main__":
    main()
