"""The load and placement files of SGLang and its peers. torch is imported only for a .pt file."""
