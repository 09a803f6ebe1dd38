"""The Seq2SeqTrainer subclass, its objectives, checkpoints and run folders."""
