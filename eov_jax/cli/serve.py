"""`eov serve`."""

import logging
import os
import signal
from typing import Annotated

import typer

from eov_jax.cli.ask import ModelArgument, PrecisionOption, TensorOption

log = logging.getLogger(__name__)


def serve(
    model: ModelArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    api_key: Annotated[str | None, typer.Option(envvar="EOV_API_KEY", help="What clients must send.")] = None,
    queue: Annotated[int, typer.Option(min=1, help="The most requests under way; more get a 503.")] = 256,
    rows: Annotated[int | None, typer.Option(min=1, help="Answers decoded at once on each device.")] = None,
    cache_tokens: Annotated[int | None, typer.Option(min=2, help="The size of each device's cache.")] = None,
    precision: PrecisionOption = None,
    tensor: TensorOption = 1,
) -> None:
    """Serve a model by OpenAI's chat API, with a page to try it."""
    import eov_jax
    from eov_jax.config import MeshConfig
    from eov_jax.serve.server import address_of, listen, make_server

    with listen(
        host, port, api_key
    ) as listener:  # first, so that a mistake is reported before the weights load
        from eov_jax.infer.service import Service
        from eov_jax.serve.app import create_app

        loaded = eov_jax.load(
            model, precision, MeshConfig(tensor=tensor), rows=rows, cache_tokens=cache_tokens
        )
        log.info("Compiling; later starts reuse the result.")
        loaded.engine.warm_up()
        service = Service(loaded)
        name = os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model
        server = make_server(create_app(service, name, api_key, queue))
        # Uvicorn passes the signal on once it has drained, which by default would kill the process.
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, server.handle_exit)
        print(f"Serving {name} at {address_of(listener)}", flush=True)
        server.run([listener])
        service.close()
