// RUN: rockfuse opt %s --pass order_launches | FileCheck %s

// The kernel that updates a parameter writes it in place, so it must wait for the one that reads
// the old value.

// CHECK: %[[P:.+]] = "rock.parameter"
// CHECK-NOT: rock.update
// CHECK: call @read(%[[P]], %{{.+}})
// CHECK: call @step(%[[P]], %[[P]])
// CHECK: func.func private @step{{.*}}aliased = [0, 1]

!row = tensor<8xf32>
#port = {shape = [8], layout = {order = [0], block = 1}}
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main() {
    %p = "rock.parameter"() {name = "p", start = "c0", packing = [], interface = #port} : () -> !row
    %new = "rock.alloc"() : () -> !row
    %y = "rock.alloc"() : () -> !row
    call @step(%p, %new) : (!row, !row) -> ()
    call @read(%p, %y) : (!row, !row) -> ()
    "rock.update"(%new, %p) : (!row, !row) -> ()
    "rock.output"(%y) {name = "y", interface = #port} : (!row) -> ()
    return
  }
  func.func private @step(%old: !row, %new: !row) attributes {fused = ["neg"]} {
    %0 = arith.negf %old : !row
    "rock.store"(%0, %new) {space = []} : (!row, !row) -> ()
    return
  }
  func.func private @read(%p: !row, %y: !row) attributes {fused = ["exp"]} {
    %0 = math.exp %p : !row
    "rock.store"(%0, %y) {space = []} : (!row, !row) -> ()
    return
  }
}
