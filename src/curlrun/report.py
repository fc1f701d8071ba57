"""`python -m curlrun.report`."""

from curlrun.cli.report import main

if __name__ == "__main__":
    main()
