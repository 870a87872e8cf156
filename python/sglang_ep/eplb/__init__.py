"""What ties our layers to SGLang's expert-parallel load balancer and its recorder."""
