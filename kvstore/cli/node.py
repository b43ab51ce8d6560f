"""`kvstore node`: flags in, one running node out. Server code is imported only when it runs."""

import logging
import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kvstore.cli.parsing import Exit, duration, fail, flag, flags_first, size
from kvstore.model.limits import COPIES_MAX, TTL_MAX_S, VALUE_BYTES_MAX, WEIGHT_MAX, WEIGHT_MIN
from kvstore.process.logs import LogFormat, LogLevel, configure
from kvstore.system.addresses import host_of, split_address

DEFAULT_ADDRESS = "127.0.0.1:7001"
NAME_LENGTH_MAX = 64
PROCESSES_MAX, FOUNDERS_MAX = 128, 256
_CLIENT_VARIABLES = {"KVSTORE_URL", "KVSTORE_TOKEN", "KVSTORE_TOKEN_FILE", "KVSTORE_LOCK_TOKEN"}


def _label(text: str) -> str:
    if not (0 < len(text) <= NAME_LENGTH_MAX and text.isprintable()):
        raise typer.BadParameter(f"it must be 1 to {NAME_LENGTH_MAX} printable characters")
    return text


def _address(text: str) -> str:
    try:
        split_address(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return text


def _addresses(text: str) -> str:
    return ",".join(dict.fromkeys(_address(part.strip()) for part in text.split(",") if part.strip()))


_NODE, _CLUSTER, _LIMITS, _ACCESS, _LOGS = "Node", "Cluster", "Limits", "Access", "Logs"
_LABEL: dict[str, Any] = {"parser": _label, "metavar": "TEXT"}
_ADDRESS: dict[str, Any] = {"parser": _address, "metavar": "HOST:PORT"}
_SIZE: dict[str, Any] = {"parser": size, "metavar": "SIZE"}
_DURATION: dict[str, Any] = {"parser": duration, "metavar": "DURATION"}


def node(
    context: typer.Context,
    data_dir: Annotated[
        Path, flag("data-dir", "Holds the data, and remembers the node and its cluster.", _NODE)
    ],
    name: Annotated[str | None, flag("name", "Unique in the cluster.", _NODE, **_LABEL)] = None,
    zone: Annotated[
        str | None, flag("zone", "Copies of a key go to distinct zones.", _NODE, **_LABEL)
    ] = None,
    processes: Annotated[
        int | None,
        flag(
            "processes",
            "Run this many members, NAME-1 and on, on consecutive ports.",
            _NODE,
            min=1,
            max=PROCESSES_MAX,
        ),
    ] = None,
    host_label: Annotated[
        str | None,
        flag("host-label", "For members that you start one by one on one machine.", _NODE, **_LABEL),
    ] = None,
    listen: Annotated[
        str | None,
        flag(
            "listen",
            f"For clients and peers. Default: as last time, or {DEFAULT_ADDRESS}.",
            _NODE,
            **_ADDRESS,
        ),
    ] = None,
    advertise: Annotated[
        str | None, flag("advertise", "Where peers reach this node, if not at --listen.", _NODE, **_ADDRESS)
    ] = None,
    memcached_listen: Annotated[
        str | None, flag("memcached-listen", "Also speak the Memcached protocol, here.", _NODE, **_ADDRESS)
    ] = None,
    memcached_prefix: Annotated[
        str, flag("memcached-prefix", "Put before its keys; the same on every node.", _NODE, **_LABEL)
    ] = "memcached/",
    join: Annotated[
        str | None,
        flag(
            "join",
            "Members to join, or all the founders.",
            _CLUSTER,
            parser=_addresses,
            metavar="HOST:PORT,...",
        ),
    ] = None,
    expect: Annotated[
        int | None,
        flag(
            "expect",
            "Found a cluster once --join leads to this many nodes.",
            _CLUSTER,
            min=1,
            max=FOUNDERS_MAX,
        ),
    ] = None,
    replace: Annotated[
        str | None, flag("replace", "Take over the tokens of this dead member or host.", _CLUSTER, **_LABEL)
    ] = None,
    weight: Annotated[
        float | None,
        flag(
            "weight", "Its share, relative to others. Default: 1.", _CLUSTER, min=WEIGHT_MIN, max=WEIGHT_MAX
        ),
    ] = None,
    vnodes: Annotated[
        int | None, flag("vnodes", "Tokens per unit of weight. Default: 128.", _CLUSTER, min=1, max=2048)
    ] = None,
    replicas: Annotated[
        int | None,
        flag(
            "replicas", "Copies of each key, fixed at founding. Default: 3.", _CLUSTER, min=1, max=COPIES_MAX
        ),
    ] = None,
    hold_level: Annotated[
        bool, flag("hold-level", "Keep the cluster readable by the release before this one.", _CLUSTER)
    ] = False,
    default_quorum: Annotated[
        Literal["strict", "sloppy"],
        flag("default-quorum", "For requests that name none. Only strict ones are linearizable.", _CLUSTER),
    ] = "strict",
    rebalance_rate: Annotated[
        int,
        flag(
            "rebalance-rate", "Bytes a second received in a move, until `throttle` is used.", _LIMITS, **_SIZE
        ),
    ] = "32MiB",  # type: ignore[assignment]  # Defaults pass through their parser too.
    tombstone_grace: Annotated[
        float,
        flag("tombstone-grace", "How long the marks of deleted and expired keys stay.", _LIMITS, **_DURATION),
    ] = "24h",  # type: ignore[assignment]
    request_timeout: Annotated[
        float, flag("request-timeout", "How long a request waits for its quorum.", _LIMITS, **_DURATION)
    ] = "2s",  # type: ignore[assignment]
    max_value: Annotated[
        int, flag("max-value", "The largest value; the same on every node.", _LIMITS, **_SIZE)
    ] = "4MiB",  # type: ignore[assignment]
    max_hints: Annotated[
        int, flag("max-hints", "Disk space for writes that other nodes missed.", _LIMITS, **_SIZE)
    ] = "1GiB",  # type: ignore[assignment]
    scrub_interval: Annotated[
        float,
        flag("scrub-interval", "The pause between two checks of all stored data.", _LIMITS, **_DURATION),
    ] = "1h",  # type: ignore[assignment]
    change_retention: Annotated[
        float, flag("change-retention", "How long a watch can be resumed.", _LIMITS, **_DURATION)
    ] = "1h",  # type: ignore[assignment]
    idempotency_window: Annotated[
        float,
        flag(
            "idempotency-window", "How long a repeated Idempotency-Key is recognised.", _LIMITS, **_DURATION
        ),
    ] = "1h",  # type: ignore[assignment]
    drain: Annotated[
        float,
        flag("drain", "How long it serves on after SIGTERM, while /readyz fails.", _LIMITS, **_DURATION),
    ] = "500ms",  # type: ignore[assignment]
    secret: Annotated[
        str | None, flag("secret", "The cluster secret; a file keeps it out of `ps`.", _ACCESS)
    ] = None,
    secret_file: Annotated[
        Path | None, flag("secret-file", "Secrets, one a line: the first is used, any is accepted.", _ACCESS)
    ] = None,
    tokens_file: Annotated[Path | None, flag("tokens-file", "Client tokens, in TOML.", _ACCESS)] = None,
    allow_anonymous: Annotated[bool, flag("allow-anonymous", "Let anyone read and write.", _ACCESS)] = False,
    allow_open_peers: Annotated[
        bool,
        flag(
            "allow-open-peers", "Also link to nodes with no secret, while a cluster gets its first.", _ACCESS
        ),
    ] = False,
    allow_host: Annotated[
        str | None,
        flag("allow-host", "Answer only to these host names, and loopback.", _ACCESS, metavar="HOST,..."),
    ] = None,
    tls_cert: Annotated[Path | None, flag("tls-cert", "This node's certificate, in PEM.", _ACCESS)] = None,
    tls_key: Annotated[Path | None, flag("tls-key", "Its private key.", _ACCESS)] = None,
    tls_ca: Annotated[
        Path | None, flag("tls-ca", "The authority of the peers' certificates.", _ACCESS)
    ] = None,
    log_format: Annotated[LogFormat, flag("log-format", "How to log.", _LOGS)] = LogFormat.TEXT,
    slow_request: Annotated[
        float, flag("slow-request", "Log requests that take longer; 0 logs none.", _LOGS, **_DURATION)
    ] = "500ms",  # type: ignore[assignment]
    log_level: Annotated[LogLevel, flag("log-level", "How much to log.", _LOGS)] = LogLevel.INFO,
) -> None:
    """Run one node, or all the members of one host."""
    from kvstore.model.settings import Settings, SettingsError
    from kvstore.process import host, server, supervisor
    from kvstore.process.credentials import Sources

    secret, secret_file = flags_first(context, secret=secret, secret_file=secret_file)
    tokens_file, allow_anonymous = flags_first(
        context, tokens_file=tokens_file, allow_anonymous=allow_anonymous
    )
    if tokens_file and allow_anonymous:
        fail("pass --tokens-file or --allow-anonymous, not both", Exit.USAGE)
    if not 0 < request_timeout <= 30:
        fail("--request-timeout must be above 0 and at most 30s", Exit.USAGE)
    if scrub_interval < 1:
        fail("--scrub-interval must be at least 1s", Exit.USAGE)
    if change_retention < 1:
        fail("--change-retention must be at least 1s", Exit.USAGE)
    if not 1 <= idempotency_window <= TTL_MAX_S:
        fail("--idempotency-window must be from 1s to 100 years", Exit.USAGE)
    if max_value > VALUE_BYTES_MAX:
        fail(f"--max-value must be at most {VALUE_BYTES_MAX >> 20}MiB", Exit.USAGE)
    if (tls_key or tls_ca) and not tls_cert:
        fail("--tls-key and --tls-ca need --tls-cert", Exit.USAGE)
    is_a_host = bool(processes) or host.is_a_hosts(data_dir)
    if is_a_host and host_label:
        fail("--host-label is for single nodes; with --processes, --name is the host's", Exit.USAGE)
    if drain > 60:
        fail("--drain must be at most 60s", Exit.USAGE)
    server_settings = server.ServerSettings(
        data_dir=data_dir,
        listen=listen,
        advertise=advertise,
        memcached_listen=memcached_listen,
        memcached_prefix=memcached_prefix,
        sources=Sources(
            secret=secret,
            secret_file=secret_file,
            tokens_file=tokens_file,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_ca=tls_ca,
        ),
        allow_anonymous=bool(allow_anonymous),
        allow_open_peers=allow_open_peers,
        hosts=tuple(host_of(it.strip()) for it in allow_host.split(",")) if allow_host else (),
        drain_s=drain,
        slow_request_s=slow_request,
    )
    settings = Settings(
        address=DEFAULT_ADDRESS,
        name=name,
        zone=zone,
        host=host_label,
        weight=weight,
        vnodes=vnodes,
        replicas=replicas,
        join=tuple(join.split(",")) if join else (),
        expect=expect,
        replace=replace,
        rebalance_rate=rebalance_rate,
        tombstone_grace_s=tombstone_grace,
        request_timeout_s=request_timeout,
        value_bytes_max=max_value,
        hint_bytes_max=max_hints,
        scrub_interval_s=scrub_interval,
        change_retention_s=change_retention,
        idempotency_window_s=idempotency_window,
        hold_level=hold_level,
        default_quorum=default_quorum,
    )
    configure(log_format, log_level)
    _warn_of_unknown_variables(context)
    try:
        if is_a_host:
            supervisor.run(server_settings, settings, processes, partial(configure, log_format, log_level))
        else:
            server.run(server_settings, settings)
    except SettingsError as error:
        fail(str(error), Exit.USAGE)
    except server.StartupError as error:
        fail(str(error))


def _warn_of_unknown_variables(context: typer.Context) -> None:
    """An unknown KVSTORE_ variable is no error, since Kubernetes makes some up for a service of that name."""
    known = {getattr(parameter, "envvar", None) for parameter in context.command.params} | _CLIENT_VARIABLES
    if unknown := sorted(name for name in os.environ if name.startswith("KVSTORE_") and name not in known):
        logging.getLogger(__name__).warning("ignoring %s, which no flag stands for", ", ".join(unknown))
