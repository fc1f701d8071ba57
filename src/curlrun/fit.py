"""`python -m curlrun.fit`."""

from curlrun.cli.fit import main

if __name__ == "__main__":
    main()
