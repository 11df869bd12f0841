"""Expressions for the values of `format`. Each allows the usual spellings, which every validator takes."""

from __future__ import annotations

from accel.text.patterns import JSON_CHARACTER, either

FREE_FORMATS = frozenset({"password", "path"})  # they allow every string
# Beside a `maxLength`, each character that a host may have takes nine states. A path's take three.
SHORT_HOST = f"https?://[a-z0-9.:-]{{1,80}}(?:[/?]{JSON_CHARACTER}*)?"
URL_FORMATS = "uri", "url", "iri", "uri-reference", "iri-reference"

_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:[1-9][0-9]{{3}}-{_DAY}|(?:[1-9][0-9]{_BY_FOUR}|(?:[2468][048]|[13579][26])00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,6}})?"
_TIME = f"{_LOCAL_TIME}(?:Z|[+-]{_CLOCK})"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HOST = r"(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,}"
_EMAIL = rf"[a-zA-Z0-9_+-]+(?:\.[a-zA-Z0-9_+-]+)*@{_HOST}"
_URI = rf"https?://{_HOST}(?::[0-9]{{1,4}})?(?:[/?](?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-F]{{2}})*)?"
_LABEL = "[a-z0-9](?:-?[a-z0-9]){0,20}"


def _some_of(units: list[str]) -> str:
    """One or more of the units, in their order."""
    return either([unit + "".join(f"(?:{later})?" for later in units[at + 1 :]) for at, unit in enumerate(units)])


def _duration() -> str:
    """ISO 8601, with no more digits than a `timedelta` holds."""
    days = _some_of([f"[0-9]{{1,5}}{unit}" for unit in "YMD"])
    time = "T" + _some_of(["[0-9]{1,5}H", "[0-9]{1,6}M", r"[0-9]{1,8}(?:\.[0-9]{1,6})?S"])
    return f"P(?:{days}(?:{time})?|{time}|[0-9]{{1,5}}W)"


def _ipv6() -> str:
    """Eight groups, or at most seven around a `::`."""

    def groups(least: int, most: int) -> str:
        some = f"[0-9a-f]{{1,4}}(?::[0-9a-f]{{1,4}}){{{max(least, 1) - 1},{most - 1}}}"
        return "" if most == 0 else some if least else f"(?:{some})?"

    return either([groups(8, 8), *(f"{groups(before, before)}::{groups(0, 7 - before)}" for before in range(8))])


def _uuid(version: int) -> str:
    return f"[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_IPV4_INTERFACE = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"{_ipv6()}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "time-local": _LOCAL_TIME,
    "date-time-local": f"{_DATE}T{_LOCAL_TIME}",
    "duration": _duration(),
    "uuid": "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    **{f"uuid{version}": _uuid(version) for version in (1, 3, 4, 5, 6, 7, 8)},
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "ipvanyaddress": either([_IPV4, _ipv6()]),
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": either([_IPV4_INTERFACE, _IPV6_INTERFACE]),
    "hostname": rf"(?:{_LABEL}\.){{0,4}}[a-z]{{2,24}}",
    **dict.fromkeys(["email", "idn-email"], _EMAIL),
    **dict.fromkeys(URL_FORMATS, _URI),
    "binary": r'(?:[ !#-\[\]-~]|\\["\\nt])*',  # ASCII, whose length in characters is its length in bytes
    **dict.fromkeys(["base64", "byte"], _base64("[A-Za-z0-9+/]")),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": "-?(?:0|[1-9][0-9]*)(?:/[1-9][0-9]*)?",
}
