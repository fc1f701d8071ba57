"""`python -m curlrun.embed`."""

from curlrun.cli.embed import main

if __name__ == "__main__":
    main()
