"""`python -m curlrun.suggest`."""

from curlrun.cli.suggest import main

if __name__ == "__main__":
    main()
