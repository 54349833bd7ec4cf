"""Says what goes wrong in many runs, how often, and which steps to look at. It asks no model.

`transcript` reads any run as replies, tool calls and messages from the user. The detectors in
`errors`, `repeats`, `replies`, `arguments` and `dialogue` find signals in one transcript, and
`summary` keeps those and little else. `trials` and `outliers` add the signals that only other runs
can show. `grouping` contrasts failing with passing runs, `ranking` orders the steps of one run,
and `triaging` chooses the runs and puts these together.
"""
