"""The load balancer. Never imports torch."""
