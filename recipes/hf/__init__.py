"""`moe-mx finetune`: a Hugging Face model."""
