"""Refuses a reload that would leave a server less protected than it is."""

from ...frontend.settings import FrontendSettings
from ...protocol.errors import SetupError


def check_still_secure(running: FrontendSettings, new: FrontendSettings) -> None:
    """Refuses to remove the last API or admin key, as a half-written file would, and to turn TLS on or off."""
    if _has_keys(running) and not _has_keys(new):
        raise SetupError("No API key is left, so anyone could use the server. Give it a key, or restart it with none.")
    if _has_admins(running) and not _has_admins(new):
        raise SetupError(
            "No admin key is left, so any client on loopback could change the fleet, and no other could. Give it one, "
            "or restart it with none."
        )
    if (running.tls is None) != (new.tls is None):
        raise SetupError("--ssl-certfile cannot be added or removed while it runs. Undo that, or restart it.")


def _has_keys(settings: FrontendSettings) -> bool:
    return bool(settings.access.api_keys or settings.access.named_keys)


def _has_admins(settings: FrontendSettings) -> bool:
    return bool(settings.access.admin_keys) or any(each.rights.admin for each in settings.access.named_keys)
