"""Machines that are Linux namespaces, joined by a bridge that leads nowhere else. Needs root."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_NAMESPACES = ["--net", "--mount", "--uts", "--pid"]


class Host:
    """It has its own network, name, processes and home folder. All end with `close`."""

    def __init__(self):
        # The inner `sh` is the first process of the namespaces, and waits for its stdin to close.
        command = ["unshare", *_NAMESPACES, "--kill-child", "--mount-proc"]
        self._holder = subprocess.Popen(
            [*command, "sh", "-c", "echo; read line"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline()
        pid = self._holder.pid
        self.pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        self._started = []

    def run(self, line, **options):
        subprocess.run(self._inside(line), check=True, timeout=300, **options)

    def start(self, line, **options):
        self._started.append(subprocess.Popen(self._inside(line), **options))

    @contextmanager
    def network(self):
        """Inside, this thread and those that it starts reach what the host reaches."""
        with (
            Path("/proc/thread-self/ns/net").open() as ours,
            Path(f"/proc/{self.pid}/ns/net").open() as theirs,
        ):
            _enter_network(theirs)
            try:
                yield
            finally:
                _enter_network(ours)

    def close(self):
        self._holder.communicate()
        for process in self._started:
            process.wait()

    def _inside(self, line):
        return ["nsenter", f"--target={self.pid}", *_NAMESPACES, "bash", "-ec", line]


class Network:
    """Hosts by name. Each finds its own disk at `home`, and the test finds it at `disk(name)`."""

    def __init__(self, names, folder, stack):
        self.home = folder / "home"
        self.home.mkdir()
        self.addresses = {name: f"10.0.0.{number}" for number, name in enumerate(names, 1)}
        self._folder = folder
        lines = [f"{address} {name}\n" for name, address in self.addresses.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        self._switch = Host()
        stack.callback(self._switch.close)
        self._switch.run("ip link add name lan up type bridge")
        self.hosts = {}
        for name in names:
            self.hosts[name] = Host()
            stack.callback(self.hosts[name].close)
            self._connect(name)

    def disk(self, name):
        return self._folder / name

    def cut(self, name):
        """The host's packets vanish. Neither end is told."""
        self._switch.run(f"ip link set to-{name} nomaster")

    def mend(self, name):
        self._switch.run(f"ip link set to-{name} master lan")

    def _connect(self, name):
        host = self.hosts[name]
        self.disk(name).mkdir()
        # Run from outside the switch's process namespace, where the host's pid means something.
        link = f"link add name to-{name} up master lan type veth peer name eth0 netns {host.pid}"
        switch = ["nsenter", f"--target={self._switch.pid}", "--net"]
        subprocess.run([*switch, "ip", *link.split()], check=True)
        host.run(
            f"""
            hostname {name}
            mount --bind {self._folder}/hosts /etc/hosts
            mount --bind {self.disk(name)} {self.home}
            ip link set lo up
            ip address add {self.addresses[name]}/24 dev eth0
            ip link set eth0 up
            """
        )


def can_make_hosts():
    """Root in a container often may not."""
    if not (shutil.which("ip") and shutil.which("unshare") and os.geteuid() == 0):
        return False
    bridge = ["ip", "link", "add", "name", "lan", "type", "bridge"]
    return subprocess.run(["unshare", *_NAMESPACES, "--fork", *bridge]).returncode == 0


@contextmanager
def network_of(*names):
    # Short, since Ray's socket paths have a limit.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as stack:
        yield Network(names, Path(folder), stack)


def _enter_network(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
