"""The front process's entry point, for `modelkiln serve` and for a client's private server."""

import logging
import os
import sys

from modelkiln_service.server.config.runtime_tuning import tune_allocator, tune_front_process, tune_garbage_collector
from modelkiln_service.server.config.settings import SettingsError, read_settings
from modelkiln_service.server.telemetry.logs import start_logging

_WRONG_USAGE = 2
_MANIFEST_BYTES = 16 << 20
"""That of a large mixture of experts, which gRPC copies for each rank."""


def main() -> None:
    try:
        settings = read_settings(sys.argv[1:], os.environ)
        start_logging(settings.network.log_level if settings.network else "error")
        # gRPC's core would write lines that are not JSON, and reads this when it is imported.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        # Starting a worker forks only to exec, for which gRPC need not stop its threads.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        tune_front_process()
        tune_allocator(_MANIFEST_BYTES)
        tune_garbage_collector()

        import asyncio

        from modelkiln_service.server.rpc.lifecycle import serve

        asyncio.run(serve(settings))
    except SettingsError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_WRONG_USAGE)
    except KeyboardInterrupt:
        pass  # While starting. Once it listens, the server handles the signal itself.
    # Everything is closed. Tearing the interpreter down would only keep the client of a private server waiting.
    logging.shutdown()
    os._exit(0)


if __name__ == "__main__":
    main()
