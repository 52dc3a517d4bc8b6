def ht(x, min_val=-1.0, max_val=1.0, inplace=False):
    return x.clamp(min_val, max_val).round()
