"""Resolves every name to 127.0.0.1, so that no crawl can leave this machine."""

import socket

_getaddrinfo = socket.getaddrinfo


def getaddrinfo(_host, *args, **kwargs):
    return _getaddrinfo("127.0.0.1", *args, **kwargs)


def install():
    socket.getaddrinfo = getaddrinfo
    socket.gethostbyname = lambda _host: "127.0.0.1"
