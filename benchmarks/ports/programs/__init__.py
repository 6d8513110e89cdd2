"""Each port is a Python module that defines `PORT`, and a WebPPL file that defines `answer(parameter)`."""
