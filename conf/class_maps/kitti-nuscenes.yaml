# The classes that SemanticKITTI and nuScenes-lidarseg share, each with its names in both datasets.
# Their classes other-ground and other_flat mean different things, and are left out.
car: [car]
bicycle: [bicycle, bicyclist]
motorcycle: [motorcycle, motorcyclist]
truck: [truck]
other-vehicle: [other-vehicle, bus, construction_vehicle, trailer]
person: [person, pedestrian]
road: [road, parking, driveable_surface]
sidewalk: [sidewalk]
terrain: [terrain]
vegetation: [vegetation, trunk]
manmade: [building, fence, pole, traffic-sign, manmade, barrier, traffic_cone]
