"""Run the site by itself: `python -m demo_site --port 8000`."""

import argparse
import signal
from contextlib import suppress

from demo_site import DemoServer, Options


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m demo_site", description="Serve the demo site.")
    for flag, default, meaning in [
        ("--port", 0, "port on 127.0.0.1; 0 picks a free one"),
        ("--recipes", Options.recipes, "size of the catalogue"),
        ("--limit", Options.limit, "requests allowed per window"),
        ("--window", Options.window, "length of that window in seconds"),
        ("--unavailable-every", Options.unavailable_every, "answer every Nth with 503; 0 is never"),
    ]:
        parser.add_argument(
            flag, type=int, default=default, metavar="N", help=f"{meaning} (default {default})"
        )
    args = vars(parser.parse_args())
    port = args.pop("port")
    try:
        server = DemoServer(Options(**args), port)
    except ValueError as error:
        parser.error(str(error))
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen on port {port}: {error}")

    # A script that stops the site gets the same summary as a person who presses Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with server, suppress(KeyboardInterrupt):
        print(f"Serving {server.url}", flush=True)
        server.serve_forever()
    print(f"The demo site saw {server.site.summary()}")


if __name__ == "__main__":
    main()
