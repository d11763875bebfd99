// The rock dialect. IRDL checks operands and required attributes; declarations.py lists all
// attributes, and verifier.py checks those and the shapes.
// Every tensor is row-major. Any other layout is a rock.transform of one that is.
irdl.dialect @rock {
  // An argument of the program.
  irdl.operation @input {
    %tensor = irdl.base "!builtin.tensor"
    %name = irdl.base "#builtin.string"
    %interface = irdl.base "#builtin.dictionary"
    irdl.results(value: %tensor)
    irdl.attributes {"name" = %name, "interface" = %interface}
  }

  // A result of the program.
  irdl.operation @output {
    %tensor = irdl.base "!builtin.tensor"
    %name = irdl.base "#builtin.string"
    %interface = irdl.base "#builtin.dictionary"
    irdl.operands(value: %tensor)
    irdl.attributes {"name" = %name, "interface" = %interface}
  }

  // State that stays on the device. `start` names its first value among the weights, and `packing`
  // brings that into the order in memory.
  irdl.operation @parameter {
    %tensor = irdl.base "!builtin.tensor"
    %name = irdl.base "#builtin.string"
    %start = irdl.base "#builtin.string"
    %packing = irdl.base "#builtin.array"
    %interface = irdl.base "#builtin.dictionary"
    irdl.results(value: %tensor)
    irdl.attributes {"name" = %name, "start" = %start, "packing" = %packing, "interface" = %interface}
  }

  // What a parameter holds after the call. Every op reads the value from before.
  irdl.operation @update {
    %tensor = irdl.base "!builtin.tensor"
    irdl.operands(value: %tensor, parameter: %tensor)
  }

  // Weights, whose data travels beside the IR. `packing` is applied to it at compile time.
  // A solver's own table has no name, and holds its `values` itself.
  irdl.operation @constant {
    %tensor = irdl.base "!builtin.tensor"
    %name = irdl.base "#builtin.string"
    %packing = irdl.base "#builtin.array"
    irdl.results(value: %tensor)
    irdl.attributes {"name" = %name, "packing" = %packing}
  }

  // A view through a chain of coordinate transforms.
  irdl.operation @transform {
    %source = irdl.base "!builtin.tensor"
    %view = irdl.base "!builtin.tensor"
    %chain = irdl.base "#builtin.array"
    irdl.operands(source: %source)
    irdl.results(view: %view)
    irdl.attributes {"chain" = %chain}
  }

  // The same elements as a tensor of its own: a view becomes a layout.
  irdl.operation @copy {
    %tensor = irdl.base "!builtin.tensor"
    irdl.operands(source: %tensor)
    irdl.results(value: %tensor)
  }

  // Two tensors joined along `axis`. More take a chain of these, since a variadic IRDL operand has
  // one type throughout.
  irdl.operation @concat {
    %first = irdl.base "!builtin.tensor"
    %second = irdl.base "!builtin.tensor"
    %joined = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    irdl.operands(first: %first, second: %second)
    irdl.results(joined: %joined)
    irdl.attributes {"axis" = %axis}
  }

  // 0, 1, 2, ...
  irdl.operation @iota {
    %tensor = irdl.base "!builtin.tensor"
    irdl.results(value: %tensor)
  }

  // A size of the call as an integer without axes. Kernels get it as an argument.
  irdl.operation @size {
    %tensor = irdl.base "!builtin.tensor"
    %size = irdl.any
    irdl.results(value: %tensor)
    irdl.attributes {"size" = %size}
  }

  // value[b, n, d] = source[b, rows[b, n], d], or `fill` where that row is out of range.
  irdl.operation @gather {
    %source = irdl.base "!builtin.tensor"
    %rows = irdl.base "!builtin.tensor"
    %value = irdl.base "!builtin.tensor"
    %fill = irdl.base "#builtin.float"
    irdl.operands(source: %source, rows: %rows)
    irdl.results(value: %value)
    irdl.attributes {"fill" = %fill}
  }

  // value[b, v, d] combines all values[b, n, d] whose rows[b, n] is v, and is the neutral element
  // where there is none. One that reaches a kernel uses atomics, and has a 32-bit result or wider.
  irdl.operation @scatter {
    %values = irdl.base "!builtin.tensor"
    %rows = irdl.base "!builtin.tensor"
    %value = irdl.base "!builtin.tensor"
    %kind = irdl.base "#builtin.string"
    irdl.operands(values: %values, rows: %rows)
    irdl.results(value: %value)
    irdl.attributes {"kind" = %kind}
  }

  // value[b, v, d] combines source[b, n, d] for n from starts[b, v] up to stops[b, v], in that
  // order. With an `order`, it takes row order[b, n] of the source in the place of row n.
  irdl.operation @segment_reduce {
    %source = irdl.base "!builtin.tensor"
    %edges = irdl.base "!builtin.tensor"
    %order = irdl.base "!builtin.tensor"
    %value = irdl.base "!builtin.tensor"
    %kind = irdl.base "#builtin.string"
    irdl.operands(source: %source, starts: %edges, stops: %edges, order: optional %order)
    irdl.results(value: %value)
    irdl.attributes {"kind" = %kind}
  }

  // value[b, v] counts the elements of ascending[b, :] that are less than wanted[b, v].
  irdl.operation @search {
    %ascending = irdl.base "!builtin.tensor"
    %wanted = irdl.base "!builtin.tensor"
    %value = irdl.base "!builtin.tensor"
    irdl.operands(ascending: %ascending, wanted: %wanted)
    irdl.results(value: %value)
  }

  // The forward algorithm, on logarithms. arrivals[b, t, s] sums the states s, s - 1, and where
  // skips[b, s] also s - 2, of the row before: arrivals + emissions at t - 1, or at first `start`.
  irdl.operation @trellis {
    %emissions = irdl.base "!builtin.tensor"
    %skips = irdl.base "!builtin.tensor"
    %start = irdl.base "!builtin.tensor"
    irdl.operands(emissions: %emissions, skips: %skips, start: %start)
    irdl.results(arrivals: %emissions)
  }

  // counts[b, t, digit] counts the words in tile t of row b whose 8 bits from `shift` on are that digit.
  irdl.operation @histogram {
    %words = irdl.base "!builtin.tensor"
    %counts = irdl.base "!builtin.tensor"
    %shift = irdl.base "#builtin.integer"
    %tile = irdl.any
    irdl.operands(words: %words)
    irdl.results(counts: %counts)
    irdl.attributes {"shift" = %shift, "tile" = %tile}
  }

  // Each row of words, stably sorted by the digit of which `counts` is the histogram.
  irdl.operation @distribute {
    %words = irdl.base "!builtin.tensor"
    %counts = irdl.base "!builtin.tensor"
    %shift = irdl.base "#builtin.integer"
    %tile = irdl.any
    irdl.operands(words: %words, counts: %counts)
    irdl.results(sorted: %words)
    irdl.attributes {"shift" = %shift, "tile" = %tile}
  }

  // Greedy non-maximum suppression among the first candidates[b] of boxes[b, :], which are each a low
  // and a high corner. A box is dropped if its intersection over union with an earlier one that was
  // kept is above thresholds[b]. kept[b, :] has the positions of the first that are not, and then -1.
  irdl.operation @suppress {
    %boxes = irdl.base "!builtin.tensor"
    %candidates = irdl.base "!builtin.tensor"
    %thresholds = irdl.base "!builtin.tensor"
    %kept = irdl.base "!builtin.tensor"
    irdl.operands(boxes: %boxes, candidates: %candidates, thresholds: %thresholds)
    irdl.results(kept: %kept)
  }

  // The one elementwise function that upstream lacks.
  irdl.operation @erfinv {
    %any = irdl.any
    irdl.operands(x: %any)
    irdl.results(value: %any)
  }

  irdl.operation @conv {
    %x = irdl.base "!builtin.tensor"
    %w = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %geometry = irdl.base "#builtin.dictionary"
    irdl.operands(x: %x, w: %w)
    irdl.results(y: %y)
    irdl.attributes {"geometry" = %geometry}
  }

  irdl.operation @conv_bwd_data {
    %dy = irdl.base "!builtin.tensor"
    %w = irdl.base "!builtin.tensor"
    %dx = irdl.base "!builtin.tensor"
    %geometry = irdl.base "#builtin.dictionary"
    irdl.operands(dy: %dy, w: %w)
    irdl.results(dx: %dx)
    irdl.attributes {"geometry" = %geometry}
  }

  irdl.operation @conv_bwd_weight {
    %dy = irdl.base "!builtin.tensor"
    %x = irdl.base "!builtin.tensor"
    %dw = irdl.base "!builtin.tensor"
    %geometry = irdl.base "#builtin.dictionary"
    irdl.operands(dy: %dy, x: %x)
    irdl.results(dw: %dw)
    irdl.attributes {"geometry" = %geometry}
  }

  // c[g, m, n] = sum over k of a[g, m, k] * b[g, n, k].
  // An optional `k_limits` gives, for each g, the k at which the sum stops. With `blocks`, b is zero
  // unless n / rows and k / terms are equal modulo the count, and those zeros are no terms of a sum.
  irdl.operation @gemm {
    %a = irdl.base "!builtin.tensor"
    %b = irdl.base "!builtin.tensor"
    %c = irdl.base "!builtin.tensor"
    irdl.operands(a: %a, b: %b)
    irdl.results(c: %c)
  }

  // softmax(query * key^T * scale + mask) * value, or a gradient of that; attention.py gives the
  // operands and each direction's results. With `parts`, every result gains a first axis of partial
  // results, each over a share of the keys, or for `key_value` of the queries.
  irdl.operation @attention {
    %query = irdl.any  %key = irdl.any  %value = irdl.any  %mask = irdl.any  %seeds = irdl.any
    %output_gradient = irdl.any  %statistic = irdl.any
    %first = irdl.any  %second = irdl.any  %third = irdl.any
    irdl.operands(
      query: %query, key: %key, value: %value, mask: optional %mask, seeds: optional %seeds,
      output_gradient: optional %output_gradient, logsumexp: optional %statistic,
      remainder: optional %statistic, delta: optional %statistic)
    irdl.results(first: %first, second: optional %second, third: optional %third)
    %direction = irdl.base "#builtin.string"
    %attention = irdl.base "#builtin.dictionary"
    irdl.attributes {"direction" = %direction, "attention" = %attention}
  }

  // Combines the last `axes` axes. If `sparse`, the source is a selection that mostly gives zero.
  // The last four kinds are moments, in f32: the mean is pivot + offset, and the squared distance is
  // from the mean. Those of the same operands belong together. For them, `partial` may give counts of
  // 0 or 1 that mark padding, or counts, offsets and squared distances, with the source as pivots.
  irdl.operation @reduce {
    %source = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %sum = irdl.is "sum"
    %prod = irdl.is "prod"
    %max = irdl.is "max"
    %min = irdl.is "min"
    %count = irdl.is "count"
    %pivot = irdl.is "pivot"
    %offset = irdl.is "offset"
    %squared_distance = irdl.is "squared_distance"
    %kind = irdl.any_of(%sum, %prod, %max, %min, %count, %pivot, %offset, %squared_distance)
    %axes = irdl.base "#builtin.integer"
    irdl.operands(source: %source, partial: variadic %source)
    irdl.results(value: %result)
    irdl.attributes {"kind" = %kind, "axes" = %axes}
  }

  // Runs `cell` over the steps of its sequences, once for each entry of `reverse`. The cell takes the
  // states and one step of each sequence, and yields the next states and one step of each output.
  // graph/recurrence/primitive.py gives the shapes. Planning adds a `config`, and the scratch memory.
  // A variadic IRDL operand has one type throughout, so each operand has a slot of its own.
  irdl.operation @rnn {
    %w0 = irdl.any  %w1 = irdl.any  %s0 = irdl.any  %s1 = irdl.any  %s2 = irdl.any
    %x0 = irdl.any  %x1 = irdl.any  %x2 = irdl.any  %x3 = irdl.any
    %x4 = irdl.any  %x5 = irdl.any  %x6 = irdl.any  %x7 = irdl.any
    %m0 = irdl.any  %m1 = irdl.any  %m2 = irdl.any
    %f0 = irdl.any  %f1 = irdl.any  %f2 = irdl.any
    %y0 = irdl.any  %y1 = irdl.any  %y2 = irdl.any  %y3 = irdl.any
    irdl.operands(
      weights0: optional %w0, weights1: optional %w1,
      state0: optional %s0, state1: optional %s1, state2: optional %s2,
      sequence0: optional %x0, sequence1: optional %x1, sequence2: optional %x2,
      sequence3: optional %x3, sequence4: optional %x4, sequence5: optional %x5,
      sequence6: optional %x6, sequence7: optional %x7,
      scratch0: optional %m0, scratch1: optional %m1, scratch2: optional %m2)
    irdl.results(
      final0: optional %f0, final1: optional %f1, final2: optional %f2,
      output0: optional %y0, output1: optional %y1, output2: optional %y2, output3: optional %y3)
    %reverse = irdl.base "#builtin.array"
    irdl.attributes {"reverse" = %reverse}
    %cell = irdl.region with size 1
    irdl.regions(cell: %cell)
  }

  // In a cell: a vector times those of the rnn's weights that `weights` numbers.
  irdl.operation @product {
    %vector = irdl.base "!builtin.tensor"
    %sums = irdl.base "!builtin.tensor"
    %weights = irdl.base "#builtin.integer"
    irdl.operands(vector: %vector)
    irdl.results(sums: %sums)
    irdl.attributes {"weights" = %weights}
  }

  // Memory for a kernel's result, or for its own use. The memory plan adds an `offset`.
  // `signals` asks for counters that start at zero, and that nothing else ever overwrites.
  irdl.operation @alloc {
    %tensor = irdl.base "!builtin.tensor"
    irdl.results(buffer: %tensor)
  }

  // Follows a call, or another alternative of it. Its own calls run in that one's place if all
  // conditions in `when` hold, and no earlier alternative applies. They must write the same results,
  // and allow the same reuse of buffers. The runtime's program.py lists the conditions.
  irdl.operation @alternative {
    %when = irdl.base "#builtin.array"
    irdl.attributes {"when" = %when}
    %calls = irdl.region with size 1
    irdl.regions(calls: %calls)
  }

  // In a kernel: writes a value to an argument. The chain `space` views the value in the shape that
  // the kernel iterates over, which is that of its GEMM's or its reductions' result.
  irdl.operation @store {
    %tensor = irdl.base "!builtin.tensor"
    %space = irdl.base "#builtin.array"
    irdl.operands(value: %tensor, destination: %tensor)
    irdl.attributes {"space" = %space}
  }
}
