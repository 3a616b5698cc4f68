"""Multi-scale deformable attention.

A team of four or eight threads serves one head of one query, each thread with up to 16 bytes of the channels. Points go
by in rounds of four: each lane of a quad locates one, and passes it to the others by shuffles. So 7 points take as many
rounds as 8. With few points `gather` takes rounds of two, and gives a thread 32 bytes of a wide 16-bit head.
"""
