"""Tests which IP addresses `--allowed-peers` lets a process dial. No test opens a socket."""

import pytest

from twostroke.common.auth.allowed_peers import ANY_PEER, AllowedPeers


@pytest.mark.parametrize(
    ("listed", "ip", "cause"),
    [
        *(("", ip, None) for ip in ("127.0.0.1", "::1", "10.1.2.3", "fd00::1", "::ffff:10.1.2.3")),
        *(("", ip, "link-local") for ip in ("169.254.1.1", "fe80::1", "fe80::1%eth0", "::ffff:169.254.1.1")),
        *(("0.0.0.0/0,::/0", ip, "link-local") for ip in ("169.254.1.1", "fe80::1", "::ffff:a9fe:101")),
        ("169.254.1.1", "169.254.1.1", None),
        ("169.254.1.1", "169.254.1.2", "link-local"),
        ("169.254.0.0/16", "::ffff:169.254.1.1", None),
        ("fe80::/10", "fe80::1", None),
        *(
            (listed, ip, "never dialled")
            for listed in ("", "0.0.0.0/0,::/0")
            for ip in ("0.0.0.0", "::", "::ffff:0.0.0.0", "224.0.0.1", "ff02::1", "::ffff:224.0.0.1")
        ),
        ("", "255.255.255.255", "never dialled"),
        ("10.0.0.0/8, fd00::/8", "10.1.2.3", None),
        ("10.0.0.0/8, fd00::/8", "fd00::2", None),
        ("10.0.0.0/8", "::ffff:10.1.2.3", None),
        ("::ffff:10.0.0.0/104", "10.1.2.3", None),
        ("10.0.0.0/8", "11.0.0.1", "11.0.0.1 is not among --allowed-peers 10.0.0.0/8"),
        ("10.0.0.0/8", "127.0.0.1", "not among"),
        ("::/0", "::ffff:10.1.2.3", "not among"),
        *(("", name, "not an IP address") for name in ("localhost", "0xa9fe0101", "10.0.0.0/8", "")),
    ],
)
def test_an_address_is_allowed_or_refused_with_its_reason(listed, ip, cause):
    reason = (AllowedPeers.parse(listed) if listed else ANY_PEER).refusal(ip)
    assert reason is None if cause is None else cause in reason
