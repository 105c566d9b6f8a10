/* Memory: an address and a size, with the buffer protocol where the CPU can reach them. */
#include "native.h"

static int memory_init(PyObject *object, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"address", "size", "owner", "on_device", "readonly", NULL};
    struct memory *self = (struct memory *)object;
    uint64_t address;
    Py_ssize_t size;
    PyObject *owner;
    int on_device = false;
    int readonly = false;

    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O&nO|pp", names, convert_u64, &address, &size,
                                     &owner, &on_device, &readonly))
        return -1;
    if (size < 0 || self->owner) {
        PyErr_SetString(PyExc_ValueError, "memory is described once, with a size of 0 or more");
        return -1;
    }
    Py_INCREF(owner);
    self->owner = owner;
    self->address = (void *)(uintptr_t)address;
    self->size = size;
    self->on_device = (char)on_device;
    self->readonly = (char)readonly;
    return 0;
}

static void memory_dealloc(PyObject *object)
{
    Py_XDECREF(((struct memory *)object)->owner);
    object_free(object);
}

static int memory_get_buffer(PyObject *object, Py_buffer *view, int flags)
{
    struct memory *self = (struct memory *)object;

    if (self->on_device) {
        view->obj = NULL;
        PyErr_SetString(PyExc_BufferError, "the CPU cannot read GPU memory; wrap it with "
                                           "torch.as_tensor() or cupy.asarray()");
        return -1;
    }
    return PyBuffer_FillInfo(view, object, self->address, self->size, self->readonly, flags);
}

int view_open(PyObject *object, Py_buffer *view, bool writable, bool *on_device)
{
    int flags = writable ? BUFFER_WRITABLE : BUFFER_SIMPLE;

    if (!PyObject_TypeCheck(object, memory_type))
        return PyObject_GetBuffer(object, view, flags);

    struct memory *memory = (struct memory *)object;
    *on_device |= memory->on_device != 0;
    return PyBuffer_FillInfo(view, object, memory->address, memory->size, memory->readonly, flags);
}

static PyObject *memory_address(PyObject *object, void *unused)
{
    (void)unused;
    return PyLong_FromVoidPtr(((struct memory *)object)->address);
}

/* The new Memory owns a memoryview, which keeps a bytearray from being resized. */
static PyObject *memory_of(PyObject *type, PyObject *object)
{
    PyObject *owner = PyMemoryView_FromObject(object);
    Py_buffer view;
    PyObject *memory = NULL;

    if (owner && PyObject_GetBuffer(object, &view, BUFFER_SIMPLE) == 0) {
        memory = PyObject_CallFunction(type, "NnOii", PyLong_FromVoidPtr(view.buf), view.len, owner,
                                       false, view.readonly);
        PyBuffer_Release(&view);
    }
    Py_XDECREF(owner);
    return memory;
}

static PyMethodDef methods[] = {{"of", memory_of, METH_O | METH_CLASS, NULL}, {0}};

static PyMemberDef members[] = {
    {"size", T_PYSSIZET, offsetof(struct memory, size), READONLY, "The number of bytes."},
    {"on_device", T_BOOL, offsetof(struct memory, on_device), READONLY, "Whether it is on a GPU."},
    {"readonly", T_BOOL, offsetof(struct memory, readonly), READONLY, NULL},
    {0}};

static PyGetSetDef properties[] = {{"address", memory_address, NULL, "Where it starts.", NULL},
                                   {0}};

static PyType_Slot slots[] = {{Py_tp_new, PyType_GenericNew},  {Py_tp_init, memory_init},
                              {Py_tp_dealloc, memory_dealloc}, {SLOT_GET_BUFFER, memory_get_buffer},
                              {Py_tp_methods, methods},        {Py_tp_members, members},
                              {Py_tp_getset, properties},      {0}};

PyType_Spec memory_spec = {"kvd._native.Memory", sizeof(struct memory), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
