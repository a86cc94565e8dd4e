"""`tokenray serve`, from its start of Ray to its last process."""

import json
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import yaml
from numba.core.caching import UserProvidedCacheLocator

from serve_app.kernels.cpu import jit
from tests.support.server import (
    BIN,
    ROOT,
    Clients,
    free_port,
    process_named,
    wait_for,
    write_config,
)

pytestmark = pytest.mark.slow  # each starts a Ray of its own


def test_a_model_that_fails_to_load_ends_the_launch(model, tmp_path):
    (tmp_path / "my model/model.safetensors").write_bytes(b"cut short")
    with launched(BIN, tmp_path, write_config(tmp_path, [model]), "--log", "-") as server:
        assert server.process.wait(240) == 1
        assert "ServeController" in server.shown()
        assert "model.safetensors is damaged" in server.shown().splitlines()[-1]


@contextmanager
def launched(commands, folder, *arguments, **environment):
    """`tokenray serve` in a process group of its own, as a shell starts it."""
    server = Clients(free_port())
    with tempfile.TemporaryDirectory(dir="/tmp") as short, (folder / "shown").open("w") as shown:
        server.process = psutil.Popen(
            [commands / "tokenray", "serve", *arguments, "--port", str(server.port)],
            cwd=folder,
            env=os.environ | {"RAY_TMPDIR": short, "XDG_STATE_HOME": str(folder), **environment},
            stdout=shown,
            stderr=shown,
            process_group=0,
        )
        server.shown = (folder / "shown").read_text
        try:
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*server.process.children(recursive=True), server.process]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def wait_until_serving(server):
    wait_for(lambda: "curl" in server.shown() or server.process.poll() is not None, 600)
    assert f"Tokenray is serving at {server.url}\n" in server.shown()
    return server.process.children(recursive=True)


def stream(server, tokens):
    body = {"max_tokens": tokens, "ignore_eos": True}
    return server.client.completions.create(model="tiny", prompt="a", stream=True, extra_body=body)


def living(processes):
    alive = psutil.wait_procs(processes, timeout=1)[1]
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_ctrl_c_finishes_running_and_queued_requests_and_leaves_no_process(model, faults, tmp_path):
    narrow = {"name": "tiny", "max_batch": 1, "threads": 1, "runner": "tests.support.faulty:Braked"}
    config = write_config(tmp_path, [model | narrow])
    environment = faults.environment | {"PYTHONPATH": str(ROOT)}
    with ThreadPoolExecutor() as threads, launched(BIN, tmp_path, config, **environment) as server:
        descendants = wait_until_serving(server)
        # Ray's dashboard is what would ask the cloud metadata addresses.
        commands = " ".join(word for process in descendants for word in process.cmdline())
        assert "gcs_server" in commands
        assert "dashboard.py" not in commands

        with server.socket("/api/v1/stream"):  # an idle socket must not hold the server up
            with faults.brake("tiny"):
                first = stream(server, 6000)
                second = threads.submit(lambda: list(stream(server, 5)))
                wait_for(lambda: server.status("tiny")["queued"])
                os.killpg(server.process.pid, signal.SIGINT)
                wait_for(lambda: "Stopping once" in server.shown())
                assert server.post("/v1/completions", {"prompt": "a"}).status_code == 503
                assert server.get("/health").status_code == 503
            assert list(first)[-1].usage.completion_tokens == 6000
            assert second.result()[-1].usage.completion_tokens == 5
            assert server.process.wait(120) == 0
        assert living(descendants) == []


def test_a_pause_of_the_controller_does_not_end_the_launch(model, faults, tmp_path):
    late = {"name": "tiny", "runner": "tests.support.faulty:LoadsLate"}
    config = write_config(tmp_path, [model | late])
    environment = faults.environment | {"PYTHONPATH": str(ROOT)}
    with launched(BIN, tmp_path, config, "--log", "-", **environment) as server:
        with faults.hold_loading():
            wait_for(lambda: "held while loading" in server.shown(), 600)
            wait_for(lambda: server.get("/health").ok)
            controller = process_named(server, "ServeController")
            controller.suspend()
            for _ in range(2):  # so that the launcher's own question has timed out too
                assert server.status("tiny")["state"] == "unknown"
            controller.resume()
        wait_until_serving(server)


def test_the_launcher_says_why_and_exits_when_the_raylet_dies(model, tmp_path):
    with launched(BIN, tmp_path, write_config(tmp_path, [model])) as server:
        descendants = wait_until_serving(server)
        [raylet] = [process for process in descendants if process.name() == "raylet"]
        raylet.kill()
        assert server.process.wait(60) == 1
        assert "Ray's raylet was ended by SIGKILL, so the server stops" in server.shown()
        assert living(descendants) == []


def test_ray_does_not_outlive_a_launcher_that_is_killed(model, tmp_path):
    with launched(BIN, tmp_path, write_config(tmp_path, [model])) as server:
        descendants = wait_until_serving(server)
        for process in descendants:  # frozen, they could not notice by themselves
            process.suspend()
        server.process.kill()
        wait_for(lambda: living(descendants) == [], 30)


@pytest.fixture
def installed(tmp_path):
    """The commands of a new environment with our wheel, which borrows this one's dependencies."""
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "serve_app", source / "serve_app", symlinks=True)
    for name in ("pyproject.toml", "README.md", "serve_config.yaml"):
        shutil.copy(ROOT / name, source)
    venv.create(environment, symlinks=True)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.check_call([*pip, "wheel", *offline, "--no-build-isolation", source], cwd=tmp_path)
    shutil.rmtree(source)
    [wheel], [packages] = tmp_path.glob("*.whl"), environment.glob("lib/*/site-packages")
    python = environment / "bin/python"
    install = [*pip, "--python", python, "install", *offline, "--ignore-installed", wheel]
    subprocess.check_call(install)
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    # Numba files compiled kernels by their source's path. Compiling them again takes a minute.
    name = UserProvidedCacheLocator.get_suitable_cache_subpath
    compiled = jit.cache_folder() / name(jit.__file__)
    if compiled.exists():
        theirs = name(str(packages / "serve_app/kernels/cpu/jit.py"))
        shutil.copytree(compiled, tmp_path / "kernels" / compiled.parent.name / theirs)
    return environment / "bin"


def test_the_wheel_serves_elsewhere_and_a_second_signal_stops_it(installed, model, tmp_path):
    environment = {"PYTHONPATH": "", "NUMBA_CACHE_DIR": str(tmp_path / "kernels")}

    def shell(line):
        variables = os.environ | environment | {"no_proxy": "127.0.0.1"}
        variables["PATH"] = f"{installed}:{variables['PATH']}"
        return subprocess.check_output(line, shell=True, cwd=tmp_path, env=variables, text=True)

    where = shell("python -c 'import serve_app; print(serve_app.__file__)'")
    assert where.startswith(str(installed.parent))
    default = yaml.safe_load(shell("tokenray serve --print-config"))
    assert default == yaml.safe_load((ROOT / "serve_config.yaml").read_text())

    flags = "--name", "tiny", "--gpu", "0"
    with launched(installed, tmp_path, "my model", *flags, **environment) as server:
        descendants = wait_until_serving(server)
        environment["TOKENRAY_URL"] = server.url
        [shown] = re.findall(r"curl .*", server.shown())
        assert shell(f"{shown} --silent | head -n 1").startswith('data: {"id":"chatcmpl')
        readme = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
        example = readme.replace(":8000", f":{server.port}").replace("smollm2", "tiny")
        # Left to itself, this random model says nothing once in 30 times.
        settled = "max_tokens=20, temperature=0, extra_body={'ignore_eos': True}, stream="
        (tmp_path / "example.py").write_text(example.replace("stream=", settled))
        assert shell("python example.py").strip()
        assert shell("echo a | tokenray chat --temperature 0 --max-tokens 20").strip()
        assert re.search(r"^tiny +ready .* cpu +fused", shell("tokenray status"), re.M)
        for file in (ROOT / "serve_app/web/static").iterdir():
            assert server.get(f"/static/{file.name}").content == file.read_bytes()
        log = tmp_path / f"tokenray/serve-{server.port}.log"
        wait_for(lambda: log.read_text().count("/v1/chat/completions") >= 3)
        assert str(log) in server.shown() and "ServeController" not in server.shown()

        [replica] = json.loads(shell("tokenray status --json"))["models"]["tiny"]["replicas"]
        psutil.Process(replica["pid"]).suspend()  # only a kill ends it now
        with server.send_unread(prompt="a", stream=True):
            wait_for(lambda: server.status("tiny")["queued"])
            server.process.terminate()
            wait_for(lambda: "Stopping once" in server.shown())
            server.process.terminate()
            assert server.process.wait(60) == 0
        assert living(descendants) == []
        assert "Traceback" not in server.shown()
