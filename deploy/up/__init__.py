"""`twostroke up`, which starts and supervises a router and its workers on one machine."""
