"""The folder that `python -m moe_mx.auto` puts on the path of the programs that it starts."""
