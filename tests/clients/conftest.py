from tests.frontend.conftest import empty_site, model, site, worker

__all__ = ["empty_site", "model", "site", "worker"]
