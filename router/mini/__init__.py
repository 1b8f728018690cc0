"""`twostroke router --mini-lb`: a stateless HTTP proxy, for our workers or SGLang's."""
