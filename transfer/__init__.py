"""How KV pages get from one worker to another: rendezvous, protocol and transports."""
