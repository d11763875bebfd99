// The rock dialect. IRDL checks operands and attributes; verifier.py checks shapes.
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

  // 0, 1, 2, ...
  irdl.operation @iota {
    %tensor = irdl.base "!builtin.tensor"
    irdl.results(value: %tensor)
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
  // An optional `depths` gives, for each g, the k at which the sum stops.
  irdl.operation @gemm {
    %a = irdl.base "!builtin.tensor"
    %b = irdl.base "!builtin.tensor"
    %c = irdl.base "!builtin.tensor"
    irdl.operands(a: %a, b: %b)
    irdl.results(c: %c)
  }

  // Combines the last `axes` axes. If `sparse`, the source is a selection that mostly gives zero.
  irdl.operation @reduce {
    %source = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %sum = irdl.is "sum"
    %prod = irdl.is "prod"
    %max = irdl.is "max"
    %min = irdl.is "min"
    %kind = irdl.any_of(%sum, %prod, %max, %min)
    %axes = irdl.base "#builtin.integer"
    irdl.operands(source: %source)
    irdl.results(value: %result)
    irdl.attributes {"kind" = %kind, "axes" = %axes}
  }

  // After outlining: memory for a result of a kernel. The memory plan adds an `offset`.
  irdl.operation @alloc {
    %tensor = irdl.base "!builtin.tensor"
    irdl.results(buffer: %tensor)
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
