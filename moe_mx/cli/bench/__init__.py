"""`moe-mx bench`: the op and the layer beside bf16."""
