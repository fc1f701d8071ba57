"""`python -m curlrun.tune`."""

from curlrun.cli.tune import main

if __name__ == "__main__":
    main()
