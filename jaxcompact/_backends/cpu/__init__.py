"""XLA loops and fusions, tuned for the CPU.

backend       makes the plans
loops         what XLA needs of a loop to compile it to native code
native        asks XLA whether it did, and probe does so once for a JAX or flags that are untested
count         packs and counts flags
scatter       lists set bits in loops, and short_rows does so in one fusion
group         sorts by small keys
repeat        writes runs of equal numbers
scan          chooses a scan's form: serial_scan, stretch_scan or short_scan
scan_job      what those forms know of a scan
"""
