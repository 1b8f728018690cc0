"""The `twostroke` command line, and its translation of SGLang's flags."""
