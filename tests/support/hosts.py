"""Turns two ranks into two hosts, each a network namespace whose name resolves to loopback."""

import ctypes
import os
import socket
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from tools.bench import link

_CLONE_NEWUTS, _CLONE_NEWNET = 0x04000000, 0x40000000


def _ip(host, command):
    return subprocess.check_output(["ip", "-n", host, *command.split()], text=True)


def _await_running(hosts, name):
    """The kernel may take a second to notice that both ends are up."""
    for host in hosts:
        while "state UP" not in _ip(host, f"link show {name}"):
            time.sleep(0.05)


def add_link(hosts, name, subnet):
    """Joins the hosts, as `subnet`.1 and `subnet`.2."""
    _ip(hosts[0], f"link add name {name} type veth peer name {name} netns {hosts[1]}")
    for rank, host in enumerate(hosts):
        _ip(host, f"address add {subnet}.{rank + 1}/24 dev {name}")
        _ip(host, f"link set {name} up")
    _await_running(hosts, name)


def add_dead_end(hosts, name, address):
    """An interface that leads nowhere and has one address on all hosts, as a container bridge."""
    for host in hosts:
        _ip(host, f"link add name {name} type veth peer name far-{name}")
        _ip(host, f"address add {address}/24 dev {name}")
        _ip(host, f"link set {name} up")
        _ip(host, f"link set far-{name} up")
    _await_running(hosts, name)


def move_to_host(hosts):
    """Makes the default group anew, over the hosts' first link, and leaves no interface set.

    Gloo stands in for NCCL, which would have found that link by itself.
    """
    rank = dist.get_rank()
    _await_running(hosts, link.INTERFACE)
    dist.barrier()
    dist.destroy_process_group()
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/run/netns", hosts[rank]).open() as namespace:
        if libc.setns(namespace.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWUTS):
            raise OSError(ctypes.get_errno(), "cannot enter the namespace")
    socket.sethostname("localhost")
    os.environ["GLOO_SOCKET_IFNAME"] = link.INTERFACE
    timeout = timedelta(seconds=60)
    store = dist.TCPStore("10.0.0.1", 29500, 2, is_master=rank == 0, timeout=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ.pop("NCCL_SOCKET_IFNAME", None)


def subnets_of(descriptors):
    """Those in which the sockets have their own addresses."""
    subnets = set()
    for descriptor in descriptors:
        with socket.socket(fileno=os.dup(descriptor)) as copy:
            subnets.add(copy.getsockname()[0].rpartition(".")[0])
    return subnets
