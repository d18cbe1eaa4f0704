"""Stands for `python` in the manual's commands: has the warm server run its arguments, and exits as that run does."""

import json
import os
import signal
import socket
import sys

if "LOCKSTEP_ATTACH" in os.environ:  # an observer attaches while Python starts, which a fork does not do
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])

connection = socket.socket(socket.AF_UNIX)
connection.connect(os.environ["MANUAL_SERVER"])
socket.send_fds(connection, [b"\n"], [0, 1, 2])
connection.sendall(json.dumps([sys.argv[1:], os.path.realpath("."), dict(os.environ)]).encode() + b"\n")
replies = connection.makefile()
process = int(replies.readline())
for forwarded in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(forwarded, lambda number, _frame: os.kill(process, number))
sys.exit(int(replies.readline() or 128 + signal.SIGKILL))
