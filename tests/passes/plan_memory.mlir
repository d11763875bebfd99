// RUN: rockfuse opt %s --pass plan_memory | FileCheck %s

// In a chain of kernels, the third buffer takes the place of the first, which is dead by then.
// The output is the caller's memory.

// CHECK: rock.workspace_bytes = 2048
// CHECK: "rock.alloc"() {offset = 0 : i64}
// CHECK-NEXT: "rock.alloc"() {offset = 1024 : i64}
// CHECK-NEXT: "rock.alloc"() {offset = 0 : i64}
// CHECK-NEXT: "rock.alloc"() :

!row = tensor<256xf32>
#port = {shape = [256], layout = {order = [0], block = 1}}
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main() {
    %x = "rock.input"() {name = "x", interface = #port} : () -> !row
    %a = "rock.alloc"() : () -> !row
    %b = "rock.alloc"() : () -> !row
    %c = "rock.alloc"() : () -> !row
    %y = "rock.alloc"() : () -> !row
    call @exp(%x, %a) : (!row, !row) -> ()
    call @exp(%a, %b) : (!row, !row) -> ()
    call @exp(%b, %c) : (!row, !row) -> ()
    call @exp(%c, %y) : (!row, !row) -> ()
    "rock.output"(%y) {name = "y", interface = #port} : (!row) -> ()
    return
  }
  func.func private @exp(%x: !row, %y: !row) attributes {fused = ["exp"]} {
    %0 = math.exp %x : !row
    "rock.store"(%0, %y) {space = []} : (!row, !row) -> ()
    return
  }
}
