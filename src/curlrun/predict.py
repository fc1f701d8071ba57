"""`python -m curlrun.predict`."""

from curlrun.cli.predict import main

if __name__ == "__main__":
    main()
