"""`python -m curlrun.judge`."""

from curlrun.cli.judge import main

if __name__ == "__main__":
    main()
