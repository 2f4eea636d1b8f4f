"""URLs as text: joining them, and keeping their credentials out of logs and outputs."""

import hashlib
import re
from pathlib import Path

from fsspec.core import split_protocol

# The second alternative is a secret that contains a slash, as AWS's do; a port number is not one.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s]*@|[^/\s:\[]+:(?!\d+/)[^\s@]{1,200}@)")
_CONTAINER_SCHEMES = ("abfs://", "abfss://", "wasb://", "wasbs://", "az://")  # CONTAINER@ACCOUNT names no user
_REST_OF_QUERY = r"""[^\s#"<>]*?(?=['),.:;\\]*(?:[\s#"<>]|::|$))"""
_WEB_QUERY = re.compile(rf"(?P<path>https?://[^\s?]*)\?(?P<query>{_REST_OF_QUERY})", re.IGNORECASE)
# Outside web URLs, a `?` that no `key=` follows is part of a name or a glob.
_KEYED_QUERY = re.compile(rf"(?P<path>\.\w{{2,5}})?\?(?P<query>[\w.%-]+={_REST_OF_QUERY})")
_FRAGMENT_CREDENTIAL = re.compile(r"""[#;]\w{0,20}(?:token|sessionid)=[^\s#?"'<>]*""", re.IGNORECASE)

_CREDENTIAL_KEY = re.compile(
    r"""^(x-amz-|x-goog-|x-oss-|x-ms-|response-)
    | signature | token | authoriz | expir | policy | credential | secret | passw | hmac | nonce | session
    | (api|access|app|auth)[-_]?(key|id) | key-pair | (^|[-_])(sig|sign|auth|pwd|pass|jwt)($|[-_])
    | ^(sv|ss|srt|sp|se|st|spr|sr|si|sip|ses|sdd|sk(oid|tid|t|e|s|v)|s[au]oid|scid)$  # Azure's shared access signature
    | ^(e|exp|oh|oe|hdnts|hdnea)$  # content delivery networks
    """,
    re.IGNORECASE | re.VERBOSE,
)
_IDENTITY_KEY = re.compile(r"id|v|(video|image|clip|file)(_?id)?|(file)?name|path|versionid", re.IGNORECASE)
_READABLE_VALUE = re.compile(r"(?:[\w.~+/-]|%2[0F]){0,64}")  # neither a nested URL nor a long token
_FILE_EXTENSION = re.compile(r"\.(?!php|as[hp]|jsp|cgi|do$|p[ly]$|html?$)\w{2,5}$", re.IGNORECASE)
_HOST_ONLY = re.compile(r"https?://[^/]*", re.IGNORECASE)
_MIN_TOKEN_LENGTH = 10  # that of a Unix time
_DIGEST_PARAMETER = re.compile(r"redacted=[0-9a-f]{12}")


def redact(text: str) -> str:
    """`text` without the credentials of any URL in it. All text that is stored or logged passes through here.

    The result still identifies the resource, and is the same after the URL is signed again. Of a query, parameters
    that name the resource stay (`/get?id=red`), known credentials are dropped, and the rest is replaced by a digest.
    """
    if "://" not in text:
        return text
    if "?" in text:
        text = _WEB_QUERY.sub(_redact_query, text)
    if "@" in text:
        text = _USER_INFO.sub(_redact_user_info, text)
    if "=" in text:
        text = _KEYED_QUERY.sub(_redact_query, text)
        text = _FRAGMENT_CREDENTIAL.sub("", text)
    return text


def strip_queries(text: str) -> str:
    """`text` as outputs without content digests store it: its URLs have no query and nothing before an `@`."""
    if "://" not in text:
        return text
    text = _WEB_QUERY.sub(r"\g<path>", text)
    text = _USER_INFO.sub("", text)
    return _KEYED_QUERY.sub(r"\g<path>", text)


def _redact_user_info(match: re.Match[str]) -> str:
    is_container = match.string.endswith(_CONTAINER_SCHEMES, 0, match.start()) and ":" not in match[0]
    return match[0] if is_container else ""


def _redact_query(match: re.Match[str]) -> str:
    path = match["path"] or ""
    kept_parameters = []
    unknown_parameters = []
    for parameter in filter(None, match["query"].split("&")):
        key, _, value = parameter.partition("=")
        if _CREDENTIAL_KEY.search(key):
            continue
        is_readable = _IDENTITY_KEY.fullmatch(key) and _READABLE_VALUE.fullmatch(value)
        if is_readable or _DIGEST_PARAMETER.fullmatch(parameter):
            kept_parameters.append(parameter)
        else:
            unknown_parameters.append(parameter)

    names_file = _FILE_EXTENSION.search(path) and not _HOST_ONLY.fullmatch(path)
    if kept_parameters or names_file:
        unknown_parameters = [parameter for parameter in unknown_parameters if not _resembles_token(parameter)]
    if unknown_parameters:
        digest = hashlib.sha256("&".join(unknown_parameters).encode(errors="surrogatepass")).hexdigest()
        kept_parameters.append(f"redacted={digest[:12]}")
    return f"{path}?{'&'.join(kept_parameters)}" if kept_parameters else path


def _resembles_token(parameter: str) -> bool:
    """Whether a parameter of a URL that already names its resource is likely to change when it is signed again."""
    key, _, value = parameter.partition("=")
    return len(value or key) >= _MIN_TOKEN_LENGTH and not _IDENTITY_KEY.fullmatch(key)


def is_local(url: str) -> bool:
    return split_protocol(url)[0] in (None, "file", "local")


def make_absolute(url: str) -> str:
    """An equivalent URL that does not depend on the working directory."""
    if is_local(url):
        return str(Path(split_protocol(url)[1]).expanduser().resolve())
    return url.rstrip("/")


def join(url: str, *names: str) -> str:
    return "/".join([url.rstrip("/"), *names])
