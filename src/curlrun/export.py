"""`python -m curlrun.export`."""

from curlrun.cli.export import main

if __name__ == "__main__":
    main()
