"""Starts the `runback` command."""

import gc


def main() -> None:
    """Loads the command with the garbage collector off, since loading makes hardly any garbage."""
    gc.disable()
    from runback import cli

    # What has been loaded stays to the end, so no later collection has to go through it.
    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
