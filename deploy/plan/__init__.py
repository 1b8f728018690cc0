"""`twostroke plan`: how many workers of each role a workload needs, from measured step times."""
